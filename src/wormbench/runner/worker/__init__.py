"""The process that holds a model, and answers the requests of the harness."""
