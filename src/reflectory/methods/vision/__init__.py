"""Methods that were published for models that look at images with tools."""
