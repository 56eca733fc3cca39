"""Working out every derived figure from the documents, to report and to mend what differs."""
