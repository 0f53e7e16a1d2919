//! Lets a loop that retries log an error once, and not on every attempt.

#[derive(Debug, Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Records an outcome, and returns its error unless the previous outcome had the same error.
    pub fn news<T>(&mut self, outcome: &anyhow::Result<T>) -> Option<&str> {
        let earlier = self.0.take();
        self.0 = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.0.as_deref().filter(|_| self.0 != earlier)
    }

    /// Returns the error of the latest outcome, if it failed.
    pub fn current(&self) -> Option<&str> {
        self.0.as_deref()
    }
}
