//! Enums that people type. They are read in any case, and a near miss gets a suggestion.

/// Declares an enum together with the word that stands for each variant, and any aliases.
#[macro_export]
macro_rules! keywords {
    ($(#[$meta:meta])* $vis:vis enum $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal $(| $alias:literal)*,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(into = "&'static str", try_from = "String")]
        $(#[$meta])*
        $vis enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            #[allow(dead_code)]
            $vis const ALL: &[Self] = &[$(Self::$variant),+];

            $vis const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl From<$name> for &'static str {
            fn from(keyword: $name) -> Self {
                keyword.as_str()
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $(if [$word $(, $alias)*].iter().any(|it| it.eq_ignore_ascii_case(text.trim())) {
                    return Ok(Self::$variant);
                })+
                Err($crate::keyword::unknown("value", &text, &[$($word),+]))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

/// The message for a `what` that is none of `choices`.
pub fn unknown(what: &str, given: &str, choices: &[&str]) -> String {
    let hint = match nearest(given, choices.iter().copied()) {
        Some((likeness, choice)) if likeness > 0.85 => format!("; did you mean `{choice}`?"),
        Some(_) => format!("; use one of: {}", choices.join(", ")),
        None => String::new(),
    };
    format!("unknown {what} {}{hint}", crate::text::quoted(given))
}

/// The choice that is most like `given`, and how like it is, from 0 to 1.
pub fn nearest<'a>(given: &str, choices: impl Iterator<Item = &'a str>) -> Option<(f64, &'a str)> {
    let given: String = given.chars().take(128).flat_map(char::to_lowercase).collect();
    choices
        .map(|choice| (strsim::jaro_winkler(&given, &choice.to_lowercase()), choice))
        .max_by(|a, b| a.0.total_cmp(&b.0))
}

/// Finds the choice that differs from `given` only in case, separators or one typing error.
///
/// This is stricter than [`nearest`], for formats where a similar key may be a real one.
pub fn misspelt<'a>(given: &str, mut choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let bare = |word: &str| crate::text::clipped(word, 128).replace(['_', '-'], "").to_lowercase();
    let given = bare(given);
    choices.find(|choice| {
        let choice = bare(choice);
        given.len().abs_diff(choice.len()) <= 1 && strsim::osa_distance(&given, &choice) <= 1
    })
}
