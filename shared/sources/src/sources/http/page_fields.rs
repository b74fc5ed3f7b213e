//! Finds the conventional fields in which an API reports further pages, or the length of the whole list.

use paceline_job::{Value, json, value_to_text};
use paceline_steps::http::HttpResponse;

const MAX_DEPTH: usize = 3;
const MORE_FLAGS: &str = "hasmore hasnext hasnextpage more moreresults istruncated";
const LAST_FLAGS: &str = "islast islastpage";
const NEXT_FIELDS: &str = "next nextcursor nextpage nextpagetoken nextpageurl nexttoken nexturl nextlink odatanextlink \
    nextoffset nextrecordsurl nextmarker nextpageuri lastevaluatedkey";
/// These are cursors only if they hold text that is not a number.
const OPAQUE_CURSORS: &str = "offset cursor after continuation continuationtoken pagetoken scrollid";
const PAGE_COUNTS: &str = "pages totalpages pagecount numpages lastpage";
const TOTALS: &str =
    "total totalcount totalitems totalresults totalentries totalsize totalelements totalrecords totalrows odatacount";
/// The objects that describe the list, unlike `stats` or `invoice`.
const METADATA_OBJECTS: &str = "meta metadata pagination paging page pageinfo info";

struct Field {
    /// From the body to the field.
    path: Vec<String>,
    value: Value,
}

/// The fields of a page's body that are not inside a list.
pub struct PageFields(Vec<Field>);

pub struct MorePagesSign {
    /// An expression for the field.
    pub expression: String,
    /// A flag such as `has_more` is set, as opposed to only a cursor, which may also be set on the last page.
    pub is_flag: bool,
    /// The pagination setting that probably fits.
    pub suggested_setting: String,
}

fn matches_normalized_name(names: &str, key: &str) -> bool {
    let normalized = key.replace(|c: char| !c.is_alphabetic(), "").to_lowercase();
    names.split_whitespace().any(|name| name == normalized)
}

fn parse_count(value: &Value) -> Option<u64> {
    value_to_text(value).ok()?.parse().ok()
}

impl Field {
    fn has_name_in_list(&self, names: &str) -> bool {
        self.path.last().is_some_and(|key| matches_normalized_name(names, key))
    }

    /// Whether another page follows, if this is a flag.
    fn get_more_flag(&self) -> Option<bool> {
        let flag =
            [true, false].into_iter().find(|flag| self.value == Value::from(*flag) && !self.value.is_number())?;
        self.has_name_in_list(MORE_FLAGS).then_some(flag).or_else(|| self.has_name_in_list(LAST_FLAGS).then_some(!flag))
    }

    fn is_next_cursor(&self) -> bool {
        let is_opaque = self.value.as_str().is_some() && parse_count(&self.value).is_none();
        // Elsewhere these names are ordinary data, or mark both ends of every page.
        let is_in_metadata = || {
            self.path.iter().rev().skip(1).all(|key| key == "data" || matches_normalized_name(METADATA_OBJECTS, key))
        };
        let is_cursor = self.has_name_in_list(OPAQUE_CURSORS) && is_opaque && is_in_metadata();
        self.value.is_true() && (self.has_name_in_list(NEXT_FIELDS) || is_cursor)
    }

    fn format_expression(&self) -> String {
        let format_key = |key: &String| match key.chars().all(|c| c.is_alphanumeric() || c == '_') {
            true => format!(".{key}"),
            false => format!("['{key}']"),
        };
        format!("page.body{}", self.path.iter().map(format_key).collect::<String>())
    }
}

impl PageFields {
    pub fn new(response: &HttpResponse) -> Self {
        let (mut fields, mut next_index) =
            (vec![Field { path: Vec::new(), value: json::read_value(&response.body) }], 0);
        while let Some(parent) = fields.get(next_index).filter(|parent| parent.path.len() <= MAX_DEPTH) {
            let pairs = parent.value.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten();
            let create_child = |(key, value): (Value, Value)| {
                Some(Field { path: [&parent.path[..], &[key.as_str()?.to_owned()]].concat(), value })
            };
            let children: Vec<Field> = pairs.map_while(create_child).collect();
            fields.extend(children);
            next_index += 1;
        }
        Self(fields)
    }

    pub fn find_next_page_indicator(&self) -> Option<MorePagesSign> {
        if self.0.iter().any(|field| field.get_more_flag() == Some(false)) {
            return None;
        }
        let flag = self.0.iter().find(|field| field.get_more_flag() == Some(true));
        let cursor = self.0.iter().find(|field| field.is_next_cursor());
        let page_count =
            || self.0.iter().find(|field| field.has_name_in_list(PAGE_COUNTS) && parse_count(&field.value) > Some(1));
        let expression = cursor.or(flag).or_else(page_count)?.format_expression();
        let suggested_setting = match cursor.map(|field| field.value.as_str().unwrap_or_default()) {
            Some(text) if text.starts_with(['/', '?']) || text.contains("://") => {
                format!("next_url = \"{expression}\"")
            }
            Some(_) => format!("cursor = {{ param = \"PARAMETER\", next = \"{expression}\" }}"),
            None => "`page_number`, `offset` or `cursor`".to_owned(),
        };
        Some(MorePagesSign { expression, is_flag: flag.is_some(), suggested_setting })
    }

    /// The length of the whole list, from a field beside the rows or in a metadata object, or from a header.
    pub fn find_total(&self, response: &HttpResponse, rows_expression: &str) -> Option<u64> {
        let describes_list = |key: &String| {
            matches_normalized_name(METADATA_OBJECTS, key) || rows_expression.split('.').any(|part| part == key)
        };
        let is_total =
            |field: &&Field| field.has_name_in_list(TOTALS) && field.path.iter().rev().skip(1).all(describes_list);
        let parse_header = |name| response.headers.get(name)?.to_str().ok()?.parse().ok();
        let in_body = self.0.iter().filter(is_total).find_map(|field| parse_count(&field.value));
        in_body.or_else(|| ["x-total-count", "x-total", "x-wp-total"].into_iter().find_map(parse_header))
    }
}
