//! Gives every column a name of its own.

use std::collections::{HashMap, HashSet};

use paceline_job::{Columns, trim_blank};

/// Trims the names, calls a blank one `column_N`, and numbers a repeated one from `_2`.
pub fn make_unique_names(header: &[&str]) -> Vec<String> {
    // Names that differ only in padding keep it, so that the job must say which it means.
    let mut spellings: HashMap<&str, HashSet<&str>> = HashMap::new();
    for name in header {
        spellings.entry(trim_blank(name)).or_default().insert(name);
    }
    let mut taken: HashSet<String> = header.iter().map(|name| Columns::normalize_name(name)).collect();
    let mut last_numbers: HashMap<String, usize> = HashMap::new();
    let name_of = |(index, written): (usize, &&str)| {
        let stem = match trim_blank(written) {
            "" => format!("column_{}", index + 1),
            trimmed if spellings[trimmed].len() == 1 => trimmed.to_owned(),
            _ => (*written).to_owned(),
        };
        let number = last_numbers.entry(stem.clone()).or_default();
        loop {
            *number += 1;
            let name = if *number == 1 { stem.clone() } else { format!("{stem}_{number}") };
            if *number == 1 && !trim_blank(written).is_empty() || taken.insert(Columns::normalize_name(&name)) {
                return name;
            }
        }
    };
    header.iter().enumerate().map(name_of).collect()
}
