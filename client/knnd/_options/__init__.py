"""The tables behind the `metric` and `index` options, which the library and the server share."""
