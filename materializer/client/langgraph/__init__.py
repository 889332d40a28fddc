"""LangGraph's store, on `Memories`. Nothing else imports LangGraph."""
