"""What `Rules` answers, one kind of question a module."""
