"""The pipeline that users build: datasets, their operators and iterators, and their JSON form."""
