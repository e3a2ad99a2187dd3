"""HTTP in, engine requests out. docs/serving.md describes the routes, and docs/architecture.md the files."""
