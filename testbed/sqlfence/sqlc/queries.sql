-- name: Deposit :exec
UPDATE account SET balance = balance + sqlc.arg(amount);
