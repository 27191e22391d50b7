package etcdlock_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/etcdlock/etcdlock"
)

func ExampleFenceHandler() {
	var fence etcdlock.Fence
	index := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	server := httptest.NewServer(etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return &fence }, index))
	defer server.Close()

	req, err := http.NewRequest(http.MethodPut, server.URL, nil)
	if err != nil {
		log.Print(err)
		return
	}
	for _, token := range []etcdlock.Token{33, 34, 33} {
		resp, err := etcdlock.SendFenced(server.Client(), req, token)
		switch {
		case errors.Is(err, etcdlock.ErrStale):
			fmt.Println(err)
		case err != nil:
			log.Print(err)
		default:
			fmt.Println(token, resp.Status)
			resp.Body.Close()
		}
	}
	// Output:
	// 33 204 No Content
	// 34 204 No Content
	// etcdlock: stale fencing token 33: the resource has accepted 34, so the lock has a newer holder
}
