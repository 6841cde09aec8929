"""`predict`: a model's reply to each record of a file."""
