"""The HTTP and JSON front end: `connection` reads requests, `app` checks them, `routes` answers."""
