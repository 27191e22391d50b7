// Package recipes tests the code of docs/recipes.md, against real etcd and the real libraries that it names.
package recipes
