"""deploy.c and self_test.c: tested C for what comes before and after the model. It is in `c/`."""
