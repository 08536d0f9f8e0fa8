"""The commands, by subject. Each only parses its flags, calls the library and prints."""
