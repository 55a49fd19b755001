"""Images, which any text can name by the hash of their pixels. Only opening one needs Pillow."""
