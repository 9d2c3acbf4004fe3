"""Files whose content, and not their name, decides whether they may be read or written."""
