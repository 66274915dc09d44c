"""The package gates. Each ecosystem is a module with one `handle_request(context)`."""
