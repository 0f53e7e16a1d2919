//! The result of a command that ran to its end, from which `main` takes the exit code.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    Fine = 0,
    Finding = 1,
}

impl Exit {
    pub(crate) fn finding_if(found: bool) -> Self {
        if found { Self::Finding } else { Self::Fine }
    }
}
