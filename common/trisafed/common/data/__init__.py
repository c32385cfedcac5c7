"""Reading the data of a site, and agreeing with other sites on what it means."""
