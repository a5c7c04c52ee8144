"""Models on Hugging Face: finding them, reading their headers, and downloading them."""
