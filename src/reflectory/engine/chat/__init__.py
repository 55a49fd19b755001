"""Chat templates: turning messages into token ids, and replies back into text."""
