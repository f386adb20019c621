"""Visual relationships with logic losses."""
