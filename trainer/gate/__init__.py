"""Which version is the champion, and which days a model may learn."""
