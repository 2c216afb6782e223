"""The simulator: a Hugging Face checkpoint behind the session interface of compiled files."""
