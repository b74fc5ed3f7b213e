"""Saves the CSV file SOURCE as TARGET, a workbook or a Parquet file."""

import sys

import pyarrow.csv
import pyarrow.parquet
import xlsxwriter

source, target = sys.argv[1:]
table = pyarrow.csv.read_csv(source)
if target.endswith(".parquet"):
    pyarrow.parquet.write_table(table, target)
else:
    with xlsxwriter.Workbook(target) as workbook:
        sheet = workbook.add_worksheet()
        for index, name in enumerate(table.column_names):
            sheet.write_column(0, index, [name, *table[name].to_pylist()])
