"""Plans a model, starts its workers on Ray, loads them and publishes the routes. It carries no request."""
