"""What the background makes of messages: entries, summaries and vectors."""
