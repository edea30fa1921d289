"""Containers of rows. Opening one finds where each row is; a row is parsed only when it is asked for."""
