"""What a subject must not do between calls: each file tries one kind of fault on a `Trial`."""
