"""From many results files to the runs at which speed or memory changed. Nothing here measures anything."""
