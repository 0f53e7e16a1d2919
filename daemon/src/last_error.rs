//! Lets a loop that retries log an error once, and not on every attempt.

#[derive(Debug, Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Records the latest outcome. Returns its error, unless the outcome before had the same one.
    pub fn news<T>(&mut self, outcome: &anyhow::Result<T>) -> Option<&str> {
        let earlier = self.0.take();
        self.0 = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.0.as_deref().filter(|_| self.0 != earlier)
    }

    /// The error of the latest outcome.
    pub fn current(&self) -> Option<&str> {
        self.0.as_deref()
    }
}
