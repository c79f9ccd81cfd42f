"""The sentences that a report opens with, one file for each kind of question."""
