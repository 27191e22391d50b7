# After a change, run `sqlc generate` here. The tests use its committed output, and do not need sqlc.
version: "2"
sql:
  - engine: postgresql
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: pgxstore, out: pgxstore, sql_package: pgx/v5}
  - engine: postgresql
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: sqlstore, out: sqlstore}
