"""What a run saves: the format, exports, the folder's files, and when they are written."""
