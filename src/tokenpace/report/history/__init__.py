"""Words, tables and charts for `tokenpace history`."""
