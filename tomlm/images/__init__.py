"""Pictures on the host: reading them, and cutting them into the tiles that a tower takes. Only this needs Pillow."""
