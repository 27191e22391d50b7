// Package vault tests the HABackend of docs/recipes.md with Vault's own suite. It is a module of its own, so that nothing
// else compiles Vault's SDK.
package vault
