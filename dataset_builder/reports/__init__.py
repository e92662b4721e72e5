"""What a language model makes of pathology reports: closed questions, and cleaned captions."""
