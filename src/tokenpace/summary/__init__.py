"""From a run's records to its figures. Nothing here measures anything."""
