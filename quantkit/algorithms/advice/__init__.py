"""Find a fix for a model that lost accuracy, and measure it before it is offered."""
