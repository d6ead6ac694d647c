"""The threads and the processes that share a job."""
