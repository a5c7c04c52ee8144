"""From a server's replies, its log and the cards to samples."""
