"""Images: from what a record says of one to its pixels, and to the tokens that the model's processor gives it."""
