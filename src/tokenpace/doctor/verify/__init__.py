"""`tokenpace doctor --verify`: tests tokenpace itself, on this machine and device, against known answers."""
