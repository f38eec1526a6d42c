"""Tables, drawings and HTML pages."""
