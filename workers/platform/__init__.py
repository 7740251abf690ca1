"""What forks, signals, exits and memory limits ask of a process."""
