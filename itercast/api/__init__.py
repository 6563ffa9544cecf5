"""One module for each public function, named after it."""
