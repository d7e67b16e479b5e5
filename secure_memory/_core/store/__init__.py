"""A person's SQLCipher files, and the changes made to them."""
