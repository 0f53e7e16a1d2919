//! Lets a loop that retries log a fault once, and not on every attempt.

#[derive(Debug, Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Records the latest outcome, and returns its error if that is news.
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
