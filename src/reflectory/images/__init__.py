"""Images, which any text can name by the hash of their bytes. Only opening one needs Pillow."""
