//! The filters that extend or replace Jinja's built-in ones.

mod coercion;
mod date_parser;
mod dates;
mod digests;
mod numbers;
mod operators;
mod text;

use minijinja::Environment;

pub(crate) fn register_filters(jinja: &mut Environment<'static>) {
    dates::register_filters(jinja);
    digests::register_filters(jinja);
    numbers::register_filters(jinja);
    operators::register_filters(jinja);
    text::register_filters(jinja);
}

/// Every filter name, so that an unknown one is rejected at compile time.
pub(crate) fn list_filter_names() -> Vec<&'static str> {
    "abs add_time attr base64 base64_decode batch bool capitalize chain count d date datetime default dictsort e escape \
     first float format fromjson groupby hmac indent int items join last length lines list lower map max md5 min omit_if_blank pprint \
     regex_find regex_findall regex_match regex_replace reject rejectattr replace reverse round safe select selectattr \
     sha1 sha256 slice sort split strftime string sum title tojson trim truncate unique unix_time upper url_host urlencode zip"
        .split_whitespace()
        .collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::template::JINJA;
    use crate::{Expr, Globals, Scope, json};

    fn eval(source: &str) -> Result<String, String> {
        let scope = Scope::from_globals(Arc::new(Globals::new(&Default::default(), &Default::default())));
        Ok(String::from_utf8(json::to_bytes(&Expr::compile(source)?.eval(&scope)?)?.to_vec()).unwrap())
    }

    #[test]
    fn every_listed_filter_exists() {
        for name in super::list_filter_names() {
            assert!(
                JINJA.compile_expression_owned(format!("'{name}' is filter")).unwrap().eval(()).unwrap().is_true(),
                "{name}"
            );
        }
    }

    #[test]
    fn filters_return_expected_values() {
        for (source, expected) in [
            ("' 00731 ' | int", "731"),
            ("'' | int", "null"),
            ("'12.0' | int", "12"),
            ("'18446744073709551617' | int", "18446744073709551617"),
            ("'1.234' | int(decimal=',')", "1234"),
            ("'1.234,50' | float(decimal=',')", "1234.5"),
            ("'-1,234.50' | float(decimal='.')", "-1234.5"),
            ("'.5' | float", "0.5"),
            ("'0.12345678901234567890' | float", "0.12345678901234567890"),
            ("'No' | bool", "false"),
            ("'03/04/2026' | date('%d/%m/%Y')", "\"2026-04-03\""),
            ("'March 4, 2026' | date", "\"2026-03-04\""),
            ("'2026/3/4' | date", "\"2026-03-04\""),
            ("'2026-03-04 10:30' | datetime(zone='America/New_York')", "\"2026-03-04T10:30:00-05:00\""),
            ("'2026-01-31' | add_time('1 month') | strftime('%d.%m.')", "\"28.02.\""),
            ("'1970-01-01T01:00:00+01:00' | unix_time", "0"),
            ("none | trim | lower", "null"),
            ("' HTTPS://me@Shop.Example.com:8443/a?b' | url_host", "\"shop.example.com\""),
            ("'example.com:8443/a' | url_host", "\"example.com\""),
            ("'a1b22' | regex_findall('[0-9]+')", "[\"1\",\"22\"]"),
            ("'a b' | regex_replace('(a) (b)', '$2$1')", "\"ba\""),
            ("('{\"a\": [1.50]}' | fromjson).a | tojson", "\"[1.50]\""),
            ("'Dear ' ~ none ~ true ~ ('!' if false)", "\"Dear true\""),
            ("[1, none, 'a'] | join('-')", "\"1--a\""),
            ("'%s/%s' | format(none, 2)", "\"/2\""),
            ("none | e | safe | indent", "\"\""),
            ("'\u{feff}\u{200b} a\u{a0}' | trim", "\"a\""),
            ("{'a': {}}.a.b.c[0] | default(false)", "false"),
            ("{'a': {}}.a.b.c is defined", "false"),
            ("{'a': '' | omit_if_blank, 'b': 0 | omit_if_blank}", r#"{"b":0}"#),
            (
                "['ab' > 'aa', '02' < '10', 1 < 2 <= 2, 'E1' == 0, none < 1, 1 not in [2]]",
                "[true,true,true,false,false,true]",
            ),
            ("'0.12345678901234567890' | float < 1", "true"),
            ("['-' * 2, 'a' + 'b', '0' or 1, 2 * (3 - 1) ** 2 - -1, 'abc'[1:]]", r#"["--","ab","0",9,"bc"]"#),
            ("'2024-03-04 10:00:00 -0500' | datetime", "\"2024-03-04T10:00:00-05:00\""),
            ("'2024-03-04 10:00:00.5 UTC' | datetime", "\"2024-03-04T10:00:00.5Z\""),
            ("'Mon, 04 Mar 2024 10:00:00 GMT' | datetime", "\"2024-03-04T10:00:00Z\""),
            ("'44392' | date('excel')", "\"2021-07-15\""),
            ("'1700000000' | datetime('%s')", "\"2023-11-14T22:13:20Z\""),
            (
                "'2027-03-24 09:00' | datetime(zone='Europe/Paris') | add_time('7 days')",
                "\"2027-03-31T09:00:00+02:00\"",
            ),
            ("'2027-03-24T08:00:00Z' | add_time('168 hours', zone='Europe/Paris')", "\"2027-03-31T10:00:00+02:00\""),
            ("'abc' | md5", "\"900150983cd24fb0d6963f7d28e17f72\""),
            ("('what do ya want for nothing?' | hmac('Jefe'))[:16]", "\"5bdcc146bf60754e\""),
            ("'Zoë' | base64 | base64_decode", "\"Zoë\""),
        ] {
            assert_eq!(eval(source).as_deref(), Ok(expected), "{source}");
        }
    }

    #[test]
    fn ambiguous_values_fail_with_hint() {
        for (source, advice) in [
            ("'1.234,50' | float", "decimal=','"),
            ("'1,234' | int", "decimal="),
            ("'1.000' | int", "decimal="),
            ("'1,5' | float(decimal='.')", "not a number"),
            ("'1.5' | int", "whole"),
            ("'nan' | float", "not a number"),
            ("'3' > 10", "| int"),
            ("3 == '3.0'", "| int"),
            ("'3' in [3, 4]", "| int"),
            ("('19' | trim) * 2", "| int"),
            ("('3' | trim) + ('19' | trim)", "`~`"),
            ("'3' > '19'", "alphabetically"),
            ("['3', '19'] | max", "| int"),
            ("['3'] | select('gt', 10) | list", "| int"),
            ("[{'on': 'no'}] | selectattr('on') | list", "| bool"),
            ("'TRUE' == true", "| bool"),
            ("not ('no' | trim)", "| bool"),
            ("1 if '0' | trim else 2", "| bool"),
            ("'a' ~ ('' | omit_if_blank)", "last filter"),
            ("'a\nb' | indent(99999999999)", "limit"),
            ("('a' * 99999) | replace('a', 'b' * 99999)", "limit"),
            ("'7/15/2021' | date", "date('%m/%d/%Y')"),
            ("'15.07.2021 10:30' | date", "date('%d.%m.%Y %H:%M')"),
            ("'44392' | date", "date('excel')"),
            ("'maybe' | bool", "not a boolean"),
            ("'03/04/2026' | date", "%d/%m/%Y"),
            ("'03/04/26' | date('%d/%m/%Y')", "%y"),
            ("'2026-02-30' | date", "not a date"),
            ("'2026-03-04T10:00' | unix_time", "zone"),
        ] {
            assert!(eval(source).unwrap_err().contains(advice), "{source}: {:?}", eval(source));
        }
    }
}
