"""One search and one shrinker, for schedules and for stores' cases alike."""
